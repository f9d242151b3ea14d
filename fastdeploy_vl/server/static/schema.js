// The form for the JSON Schema that every file's fields follow.

import { onClick, onSubmit, ui } from "./dom.js";
import { changed, library, onChange } from "./library.js";
import { isBusy, lacksFields, queue } from "./reading.js";
import { sentence } from "./wording.js";

const EXAMPLE = `{
 "type": "object",
 "properties": {
  "invoice_number": {"type": "string"},
  "invoice_date": {"type": "string", "format": "date"},
  "vendor": {"type": "string"},
  "total": {"type": "number"}
 }
}`;

let previousSchema = ""; // This comes back if the server refuses the new one.

function useSchema(text) {
  library.schema = text;
  changed();
  // A file that is under way gets its fields when it ends, and one that was stopped stays so.
  for (const item of library.items) {
    if (item.file && lacksFields(item) && !isBusy(item) && item.state !== "stopped") queue(item);
  }
}

function faultIn(text) {
  try {
    const schema = JSON.parse(text);
    return schema?.constructor === Object
      ? ""
      : 'A schema is a JSON object, with its fields under "properties".';
  } catch (error) {
    return `This is not JSON. ${sentence(error.message)}`;
  }
}

function submit() {
  const text = ui.schema.value.trim();
  ui.schemaError.textContent = faultIn(text);
  if (ui.schemaError.textContent) return;
  if (text !== library.schema) previousSchema = library.schema;
  ui.schemaEditor.open = false;
  ui.schemaEditor.firstElementChild.focus();
  useSchema(text);
}

function noteRefusal({ schema, reason }) {
  if (schema !== library.schema) return;
  ui.schemaError.textContent = sentence(reason);
  ui.schemaEditor.open = true;
  ui.fieldsTab.click();
  const fallback = previousSchema;
  previousSchema = "";
  useSchema(fallback);
}

async function openFile() {
  const [file] = ui.schemaFile.files;
  ui.schema.value = await file.text();
  ui.schemaFile.value = ""; // This lets the same file be chosen again.
  submit();
}

export function connectSchema() {
  const draft = sessionStorage.getItem("schema");
  ui.schema.value = draft ?? EXAMPLE;
  addEventListener("pagehide", () => sessionStorage.setItem("schema", ui.schema.value));

  let isFirstShowing = true;
  onChange(() => {
    ui.clearSchema.hidden = !library.schema;
    if (isFirstShowing && library.schema) {
      ui.schemaEditor.open = false;
      ui.schema.value = draft ?? library.schema;
    }
    isFirstShowing = false;
  });
  onSubmit(ui.schemaForm, submit);
  onClick(ui.clearSchema, () => useSchema(""));
  onClick(ui.openSchema, () => ui.schemaFile.click());
  ui.schemaFile.addEventListener("change", openFile);
  document.addEventListener("schema-refused", (event) => noteRefusal(event.detail));
}
