// On Linux, MLX ships with a reference BLAS. Loaded globally before it, this library sends its matmuls to OpenBLAS.

extern "C" {

void scipy_cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
void scipy_cblas_sgemv(int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

__attribute__((visibility("default"))) void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k,
                                                        float alpha, const float* a, int lda, const float* b, int ldb,
                                                        float beta, float* c, int ldc) {
  constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;
  if (order != kRowMajor || m != 1 || k == 0) {
    return scipy_cblas_sgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
  }
  // One row is a matrix-vector product, which skips packing the weights and so moves them three times as fast.
  int step = trans_a == kPlain ? 1 : lda;
  if (trans_b == kPlain) return scipy_cblas_sgemv(order, kTransposed, k, n, alpha, b, ldb, a, step, beta, c, 1);
  scipy_cblas_sgemv(order, kPlain, n, k, alpha, b, ldb, a, step, beta, c, 1);
}
}
