// cuBLAS. torch allocates its workspaces, so they are counted; it only needs handles, and an algorithm to exist.
#include <string.h>

#define HEURISTIC_BYTES 96

static char anything;

#define MAKES_A_HANDLE(name) \
  int name(void **handle) { return *handle = &anything, 0; }

MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  memset(results, 0, HEURISTIC_BYTES);
  return *found = 1, 0;
}
