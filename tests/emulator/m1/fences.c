// Mesa waits for a fence when it uploads a kernel's tables, and its pretended GPU has none to give.

int drmSyncobjExportSyncFile(int gpu, unsigned fence, int* file) {
  *file = 1 << 30;  // which is never open
  return 0;
}

int drmSyncobjImportSyncFile(int gpu, unsigned fence, int file) { return 0; }
