// A file as the data: URL that is sent.

const JPEG = "data:image/jpeg;base64,/9j/";
const [PNG_OR_WEBP, TURNED_OR_MOVING] = [/^(.PNG|RIFF.{4}WEBP)/s, /eXIf|EXIF|Orientation|Raw profile|acTL|ANIM/];

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/**
 * Gives the URL, and whether it is a picture that this browser shows. Browsers and the server agree on a
 * JPEG's EXIF rotation, but not on other formats' rotation or frames. Such files are redrawn as PNG, so the
 * model sees what its boxes will lie on. A browser that opens PDFs or TIFFs would keep only their first page.
 */
export async function readFile(file) {
  const url = await dataUrl(file);
  if (/^[^,]*,(JVBERi|SUkq|SUkr|TU0A)/.test(url.slice(0, 200))) return [url, false];
  const image = Object.assign(new Image(), { src: url });
  try {
    await image.decode();
    const bytes = new TextDecoder("latin1").decode(await file.arrayBuffer());
    if (url.startsWith(JPEG) || (PNG_OR_WEBP.test(bytes) && !TURNED_OR_MOVING.test(bytes))) return [url, true];
    const { naturalWidth: width, naturalHeight: height } = image;
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").drawImage(image, 0, 0, width, height);
    return [await dataUrl(await new Promise((resolve) => canvas.toBlob(resolve))), true];
  } catch {
    return [url, false]; // the server opens more formats, and says what is wrong with others
  }
}
