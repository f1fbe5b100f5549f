// Paints masks on a context whose transform maps frame pixels to the canvas at `scale`.

export function applyViewTransform(context, { scale, left, top }) {
  context.transform(scale, 0, 0, scale, left, top);
}

export function fillMask(context, mask, color, opacity) {
  Object.assign(context, { fillStyle: color, globalAlpha: opacity });
  context.fill(mask.outline, "evenodd");
  context.globalAlpha = 1;
}

/** Paint the outline of `mask`, `width` CSS pixels wide, with `dashes` in CSS pixels. */
export function strokeMask(context, mask, color, width, scale, dashes = []) {
  Object.assign(context, { strokeStyle: color, lineWidth: width / scale, lineJoin: "bevel" });
  context.setLineDash(dashes.map((length) => length / scale));
  context.stroke(mask.outline);
}
