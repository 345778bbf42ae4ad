// The chosen cell, and the window of cells around it that the grid spells out.

const WINDOW_TOKENS = Math.min(13, tokens.length);
const COLUMN_WIDTH = 70; // pixels

const chosen = { token: tokens.length - 1, loop: 0 };
const corner = { token: 0, loop: 0 }; // the window's first cell
const views = [];

/** The grid also needs a column for the token and, unless all loops fit, one for the last loop. */
function windowLoops() {
  const columns = Math.floor(byId("grid").clientWidth / COLUMN_WIDTH) - 1;
  return columns >= trace.loops ? trace.loops : clamp(columns - 1, 1, trace.loops);
}

/** A window moves as little as it can, but after a jump it is centred. */
function movedStart(start, size, index, total) {
  const isJump = index < start - 1 || index > start + size;
  const moved = isJump ? index - Math.floor(size / 2) : clamp(start, index - size + 1, index);
  return clamp(moved, 0, total - size);
}

function choose(token, loop) {
  chosen.token = clamp(token, 0, tokens.length - 1);
  chosen.loop = clamp(loop, 0, trace.loops - 1);
  corner.token = movedStart(corner.token, WINDOW_TOKENS, chosen.token, tokens.length);
  corner.loop = movedStart(corner.loop, windowLoops(), chosen.loop, trace.loops);
  for (const view of views) view();
}

const redraw = () => choose(chosen.token, chosen.loop);

/** Each pair names the keys that go back and forth. */
function steerByKeys(target, [earlierToken, laterToken], [earlierLoop, laterLoop]) {
  const steps = {
    [earlierToken]: [-1, 0],
    [laterToken]: [1, 0],
    [earlierLoop]: [0, -1],
    [laterLoop]: [0, 1],
    PageUp: [-WINDOW_TOKENS, 0],
    PageDown: [WINDOW_TOKENS, 0],
    Home: [-Infinity, 0],
    End: [Infinity, 0],
  };
  target.onkeydown = (event) => {
    const step = steps[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(chosen.token + step[0], chosen.loop + step[1]);
  };
}

const ACROSS = ["ArrowLeft", "ArrowRight"];
const DOWN = ["ArrowUp", "ArrowDown"];
