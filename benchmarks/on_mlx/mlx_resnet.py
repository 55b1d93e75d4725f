"""ResNet-18 through PomonaMLX, against the same network written by hand in MLX with batch norm folded."""

import functools
from typing import Any

import measuring
import mlx.core as mx
import mlx.nn
import numpy as np
import timm
import torch

import pomona


def folded(conv: torch.nn.Conv2d, norm: torch.nn.BatchNorm2d) -> Any:
    fused = torch.nn.utils.fuse_conv_bn_eval(conv, norm)
    weight = mx.array(fused.weight.detach().permute(0, 2, 3, 1).contiguous().numpy())
    bias = mx.array(fused.bias.detach().numpy())
    return lambda x: mx.conv2d(x, weight, conv.stride, conv.padding) + bias


def by_hand(net: Any) -> Any:
    stem, pool = folded(net.conv1, net.bn1), mlx.nn.MaxPool2d(3, 2, 1)
    blocks = [
        (folded(block.conv1, block.bn1), folded(block.conv2, block.bn2), block.downsample and folded(*block.downsample))
        for layer in (net.layer1, net.layer2, net.layer3, net.layer4)
        for block in layer
    ]
    weight, bias = mx.array(net.fc.weight.detach().numpy()), mx.array(net.fc.bias.detach().numpy())

    def forward(image: np.ndarray) -> np.ndarray:
        x = pool(mx.maximum(stem(mx.array(image).transpose(0, 2, 3, 1)), 0))
        for first, second, shortcut in blocks:
            x = mx.maximum(second(mx.maximum(first(x), 0)) + (shortcut(x) if shortcut else x), 0)
        return np.array(mx.addmm(bias, x.mean((1, 2)), weight.T))

    return forward


def main() -> None:
    net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    path, peer = measuring.lowered(torch.export.export(net, (image,))), functools.partial(by_hand(net), image.numpy())
    for way in measuring.each_way():
        call = functools.partial(pomona.load(path), image)
        np.testing.assert_allclose(call().numpy(), peer(), atol=1e-3)
        ours, theirs = measuring.interleaved(call, peer, rounds=12, calls=8)
        detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms"
        measuring.report(f"ResNet-18, time against hand-written MLX, {way}", ours / theirs, detail, at_most=1.0)


if __name__ == "__main__":
    main()
