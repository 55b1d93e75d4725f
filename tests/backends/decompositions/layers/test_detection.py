"""torchvision's operators."""

import pytest
import torch
from harness import Function, check, on_both
from torch import rand, randn

ops = pytest.importorskip("torchvision.ops")


def boxes(count, side=12):
    corner = rand(count, 2) * side - 3
    return torch.cat([corner, corner + rand(count, 2) * side], 1)


@on_both
def test_suppression_of_the_boxes_that_pass_a_threshold_even_if_none_does(backend):
    def forward(found, scores):
        passes = scores > 0.3
        kept = ops.nms(found[passes], scores[passes], 0.2)
        torch._check(kept.shape[0] <= found.shape[0])
        return kept, found[passes][kept]

    chain = torch.arange(20.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 2])
    check(backend, forward, (boxes(20), rand(20)), (chain, torch.ones(20)), (boxes(20), torch.zeros(20)))


@on_both
@pytest.mark.slow
def test_pooling_from_boxes_that_leave_the_image(backend):
    def forward(images, rois):
        return ops.roi_align(images, rois, (2, 3), 0.5, 2), ops.roi_align(images, rois, (3, 2), 2, aligned=True)

    rois = torch.cat([torch.randint(2, (9, 1)), boxes(9)], 1)
    rois[0, 1:], rois[1, 1:] = torch.tensor([-90, -70, 80, 60]), 2
    check(backend, forward, (randn(2, 3, 7, 6), rois))


@on_both
@pytest.mark.slow
def test_a_deformable_convolution_in_groups(backend):
    layer = ops.DeformConv2d(4, 6, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
    model = Function(lambda m, x, offset: m.layer(x, offset), layer=layer)
    check(backend, model, (randn(2, 4, 5, 6), randn(2, 24, 3, 6) * 2))


@on_both
@pytest.mark.slow
def test_a_detector_with_its_post_processing(backend):
    """torch cannot export torchvision's own, because `batched_nms` asks whether there are any boxes."""
    from torchvision.models.detection import RetinaNet, anchor_utils, image_list

    def forward(m, x):
        features = [m.net.backbone(x)]
        found, (anchors,) = m.net.head(features), m.net.anchor_generator(image_list.ImageList(x, [(32, 32)]), features)
        corners = m.net.box_coder.decode_single(found["bbox_regression"][0], anchors)
        scores, labels = (found["cls_logits"][0] * 3 + 13.8).sigmoid().max(1)
        passes = scores > 0.6
        corners, scores, labels = corners[passes], scores[passes], labels[passes]
        kept = ops.nms(corners + labels[:, None] * 99.0, scores, 0.3)[:5]
        return corners[kept], scores[kept], labels[kept]

    net = RetinaNet(torch.nn.Conv2d(3, 32, 8, 8), 3, anchor_generator=anchor_utils.AnchorGenerator(((16,),), ((1,),)))
    net.head.classification_head.conv = net.head.regression_head.conv = torch.nn.Identity()
    check(backend, Function(forward, net=net), (randn(1, 3, 32, 32),), (torch.zeros(1, 3, 32, 32),))


@on_both
def test_the_largest_feature_of_each_bin(backend):
    rois = torch.cat([torch.randint(2, (9, 1)), boxes(9)], 1)
    rois[0, 1:], rois[1, 1:], rois[2, 1:] = torch.tensor([-90, -70, 80, 60]), 3, 40
    check(backend, lambda *inputs: ops.roi_pool(*inputs, (2, 3), 0.5), (randn(2, 3, 7, 6), rois))
