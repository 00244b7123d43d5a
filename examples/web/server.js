export const BUILD_HINT = "Check the connection, and that the server has the output directory of npm run build.";

/** Fetch `path`, relative to the page, as a File. */
export async function fetchFile(path, signal) {
  try {
    const response = await fetch(path, { signal });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return new File([await response.blob()], path.split("/").pop());
  } catch (error) {
    throw new Error(`${path} couldn't be fetched (${error.message}). ${BUILD_HINT}`);
  }
}
