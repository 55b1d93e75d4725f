import torch
from harness import Rejected, check, on_both


@on_both
def test_each_run_of_equal_elements_gives_one(backend):
    calls = [(torch.tensor(each),) for each in ([[1.0, 1, 2], [2, 1, 3]], [[5.0] * 3] * 2)]
    check(backend, torch.unique_consecutive, *calls)


@on_both
def test_unique_values_with_their_places_and_counts(backend):
    def forward(x):
        return x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(
            return_inverse=True, return_counts=True
        )

    calls = [(torch.tensor(each),) for each in ([[3.0, 1, 1], [2, 1, 3]], [[5.0] * 3] * 2)]
    check(backend, forward, *calls)


@on_both
def test_rows_are_reduced_by_their_index(backend):
    def forward(x, index, rows):
        return [
            x.index_reduce(1, index, rows, how, include_self=own)
            for how in ("amax", "amin", "prod", "mean")
            for own in (True, False)
        ]

    x, rows = torch.randn(2, 4), torch.randn(2, 3)
    check(backend, forward, (x, torch.tensor([3, 0, 3]), rows), Rejected((x, torch.tensor([4, 0, 3]), rows)))


@on_both
def test_each_of_several_experts_writes_its_rows_even_if_it_has_none(backend):
    def forward(x):
        result = torch.zeros_like(x)
        for expert in range(5):
            (rows,) = torch.where(x.argmax(-1) == expert)
            result[rows] = x[rows].sin() + expert
        return result

    calls = [(torch.eye(3)[rows],) for rows in ([0, 1, 2, 2], [1, 1], [2, 0, 0])]
    check(backend, forward, *calls, dynamic=[{0: torch.export.Dim("n", max=8)}])


@on_both
def test_a_mask_on_an_inner_axis_may_keep_nothing(backend):
    def forward(x, edges):
        source, target = edges[:, edges[0] != edges[1]]
        return x.index_add(0, target, x[source])

    check(
        backend,
        forward,
        *[(torch.randn(3, 2), torch.tensor(each)) for each in ([[0, 1, 2], [1, 1, 0]], [[0, 1, 2]] * 2)],
    )


@on_both
def test_a_number_is_found_in_a_sorted_sequence(backend):
    def model(x):
        return torch.searchsorted(x, 0.1), torch.searchsorted(x, 0.1, right=True), torch.bucketize(3, x)

    check(backend, model, [torch.tensor([-1, 0.1, 0.1, 2, 5])])
