# Several GPUs. A layout need not use them all: one GPU is often the fastest for one stream.
version: 1
extends: single-gpu
knobs:
  tp: auto
  pp: auto
  dp: auto
  expertParallel: [false, true]
