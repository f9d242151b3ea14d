// Turns a file into the data: URL that is sent.

const JPEG_URL = "data:image/jpeg;base64,/9j/";
const PDF_OR_TIFF_URL = /^[^,]*,(JVBERi|SUkq|SUkr|TU0A)/; // These are their signatures in base64.
const URL_HEAD_LENGTH = 200;
const PNG_OR_WEBP = /^(.PNG|RIFF.{4}WEBP)/s;
const TURNED_OR_MOVING = /eXIf|EXIF|Orientation|Raw profile|acTL|ANIM/;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function redrawnAsPng(image) {
  const canvas = document.createElement("canvas");
  canvas.width = image.naturalWidth;
  canvas.height = image.naturalHeight;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return dataUrl(await new Promise((resolve) => canvas.toBlob(resolve)));
}

/**
 * Gives the URL as `file`, and whether it is a picture that this browser shows.
 *
 * Browsers and the server agree on a JPEG's EXIF rotation, but not on other formats' rotation or frames. Such
 * files are redrawn as PNG, so the model sees what its boxes will lie on. A browser that opens PDFs or TIFFs
 * would keep only their first page.
 */
export async function readFile(file) {
  const url = await dataUrl(file);
  if (PDF_OR_TIFF_URL.test(url.slice(0, URL_HEAD_LENGTH))) return { file: url, isPicture: false };
  const image = new Image();
  image.src = url;
  try {
    await image.decode();
    const bytes = new TextDecoder("latin1").decode(await file.arrayBuffer());
    const isPlain = url.startsWith(JPEG_URL) || (PNG_OR_WEBP.test(bytes) && !TURNED_OR_MOVING.test(bytes));
    return { file: isPlain ? url : await redrawnAsPng(image), isPicture: true };
  } catch {
    return { file: url, isPicture: false }; // The server opens more formats, and says what is wrong with others.
  }
}
