# A model that fits on one GPU. The KV types stop at q8_0: smaller ones change the answers.
version: 1
knobs:
  flashAttn: [auto, on, off]
  ctk: [f16, q8_0]
  ctv: [f16, q8_0]
  ngl: auto
  ub: [128, 256, 512, 1024, 2048]
  b: [2048, 4096]
  t: auto
  loadMode: [auto, none]
