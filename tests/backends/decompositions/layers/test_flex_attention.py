import torch
from harness import Function, check, on_both
from torch import randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@on_both
def test_a_score_function_and_a_mask_that_hides_a_whole_row(backend):
    def forward(m, q, k, v):
        def by_distance(score, batch, head, i, j):
            return score.tanh() - m.slopes[head] * (i - j).abs()

        mask = create_block_mask(lambda batch, head, i, j: (j < i) & m.shown[j], None, None, 5, 6, "cpu")
        return flex_attention(q, k, v, by_distance, mask, enable_gqa=True)

    model = Function(forward, slopes=torch.rand(4), shown=torch.arange(6) != 2)
    check(backend, model, (randn(2, 4, 5, 16), randn(2, 2, 6, 16), randn(2, 2, 6, 16)))
