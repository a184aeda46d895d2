# No GPU. There are no graphs here, so the question is whether compiling pays.
version: 1
knobs:
  eager: [false, true]
  tp: auto
  batchTokens: [null, 512, 8192]
  blockSize: [null, 32]
  specMethod: auto
  specTokens: [3, 1, 5]
