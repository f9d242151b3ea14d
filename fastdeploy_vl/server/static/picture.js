// A file as the picture that is both shown and sent.

const JPEG = "data:image/jpeg;base64,/9j/";

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/**
 * Browsers and the server agree on a JPEG's EXIF rotation, but not on other formats' rotation
 * or frames. Those are redrawn as PNG, so the model sees what its boxes will lie on.
 */
export async function readPicture(file) {
  const image = new Image();
  image.src = await dataUrl(file);
  await image.decode();
  const { naturalWidth: width, naturalHeight: height } = image;
  if (image.src.startsWith(JPEG)) return { url: image.src, width, height };
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0, width, height);
  return { url: await dataUrl(await new Promise((resolve) => canvas.toBlob(resolve))), width, height };
}
