// Mouse, touch and keyboard handlers for the piano roll. The browser handles touch scrolling and the scroll bar.

const ZOOM_FACTOR = 1.5;

export function addGestures(scrollContainer, roll, { seek, togglePlay }) {
  const getLocalPosition = ({ clientX, clientY }) => {
    const { left, top } = scrollContainer.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  const getTouchDistance = ([a, b]) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

  scrollContainer.onpointermove = (event) => roll.focusNote(roll.findNote(...getLocalPosition(event)));
  scrollContainer.onpointerleave = ({ pointerType }) => pointerType === "mouse" && roll.focusNote(null);
  scrollContainer.onblur = () => roll.focusNote(null);
  scrollContainer.onfocus = () => scrollContainer.matches(":focus-visible") && roll.moveFocus(0);
  scrollContainer.onclick = (event) => {
    roll.focusNote(roll.findNote(...getLocalPosition(event)));
    seek(roll.xToTime(getLocalPosition(event)[0]));
  };

  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey) roll.zoom(Math.exp(-event.deltaY / 250), getLocalPosition(event)[0]);
    else if (scrollContainer.scrollWidth > scrollContainer.clientWidth)
      scrollContainer.scrollLeft += event.deltaX + event.deltaY;
    else return;
    event.preventDefault();
  };
  scrollContainer.addEventListener("wheel", onWheel, { passive: false });

  let previousPinchDistance = 0;
  const onTouch = (event) => {
    if (event.touches.length !== 2) return;
    const centerX = (getLocalPosition(event.touches[0])[0] + getLocalPosition(event.touches[1])[0]) / 2;
    if (event.type === "touchmove" && previousPinchDistance)
      roll.zoom(getTouchDistance(event.touches) / previousPinchDistance, centerX);
    previousPinchDistance = getTouchDistance(event.touches);
    if (event.cancelable) event.preventDefault();
  };
  for (const type of ["touchstart", "touchmove"]) scrollContainer.addEventListener(type, onTouch, { passive: false });

  const keyHandlers = {
    ArrowRight: () => roll.moveFocus(1),
    ArrowLeft: () => roll.moveFocus(-1),
    PageDown: () => (scrollContainer.scrollLeft += 0.8 * scrollContainer.clientWidth),
    PageUp: () => (scrollContainer.scrollLeft -= 0.8 * scrollContainer.clientWidth),
    Home: () => (scrollContainer.scrollLeft = 0),
    End: () => (scrollContainer.scrollLeft = scrollContainer.scrollWidth),
    "+": () => roll.zoom(ZOOM_FACTOR),
    "=": () => roll.zoom(ZOOM_FACTOR),
    "-": () => roll.zoom(1 / ZOOM_FACTOR),
    Enter: () => roll.focusedNote && seek(roll.focusedNote.onset),
    " ": togglePlay,
  };
  scrollContainer.onkeydown = (event) => {
    if (!Object.hasOwn(keyHandlers, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keyHandlers[event.key]();
  };
}
