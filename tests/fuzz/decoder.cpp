// Decodes each MLX payload on standard input.

#include "mlx_backend/program.h"
#include "payloads.h"

int main() {
  try_each_payload([](pomona::Bytes payload) { pomona::mlx::decode(payload); });
}
