# One GPU. Graphs and drafting are the large effects; most of the rest trade memory.
version: 1
knobs:
  eager: [false, true]
  optLevel: [null, 1]
  batchTokens: [null, 1024, 4096, 8192]
  maxSeqs: auto
  kvDtype: [null, fp8]
  attention: auto
  perfMode: [null, interactivity, throughput]
  specMethod: auto
  specTokens: [3, 1, 5]
