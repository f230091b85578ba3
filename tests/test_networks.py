"""Every edge network learns, and takes the whole way through the compiler."""

import numpy as np
import pytest
import torch
from helpers import build_in_tensorrt, check_plugin_nodes, compiled, eager, lint_tensorrt, op_types

import edgesod
from edgesod.compiler.capture import Probability
from edgesod.data.datasets import open_dataset
from edgesod.data.generated import scenes
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.evaluate.agreement import distances
from edgesod.graph import serialise
from edgesod.models.registry import NETWORKS
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.scales import Calibration
from edgesod.steps.options import TARGETS
from edgesod.steps.targets import lower
from edgesod.training.processes import Group
from edgesod.training.recipes import make_recipe, usual_values
from edgesod.training.trainer import Trainer

PLUGINS = {"pcfnet": {"SpectralFilter", "DynamicConv"}, "udcnet": {"FFT"}, "dpuformer": {"FFT", "SpectralFilter"}}
EDGE = [one for one in NETWORKS if one.size == "edge"]
every_edge_network = pytest.mark.parametrize("network", EDGE, ids=str)


def batch_of(pairs, size):
    images = np.stack([Preprocessing(*size)(rgb) for rgb, _ in pairs])
    masks = np.stack([resize(mask.astype(np.float32), *size)[None] > 0.5 for _, mask in pairs])
    return [torch.from_numpy(one).float().contiguous(memory_format=torch.channels_last) for one in (images, masks)]


def fit(network, images, masks, steps, **changes):
    """From random weights, on one batch, by the network's own loss and optimizer."""
    values = {"epochs": steps, "rate": 1e-2, "backbone_rate": 3e-3, "hard_share": 0} | changes
    recipe = make_recipe(usual_values(network.name, network.size) | values)
    trainer = Trainer(network.build(images.shape[2:]).train(), recipe, Group())
    losses = [trainer.step(images, masks, step) for step in range(steps)]
    torch.optim.swa_utils.update_bn([images], trainer.net)  # running statistics lag in so short a run
    return trainer.net.eval(), losses


@pytest.mark.slow
@every_edge_network
def test_it_overfits_eight_real_images(network, public_data):
    images, masks = batch_of([sample.read() for sample in open_dataset(public_data / "EORSSD").train[:8]], (128, 128))
    found = fit(network, images, masks, 180)[0](images) > 0
    assert (found & masks.bool()).sum() / (found | masks.bool()).sum() > 0.9


@every_edge_network
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_takes_the_same_steps(network, precision):
    images, masks = batch_of([scene.draw() for scene in scenes(2)], (64, 64))
    runs = []
    for choice in ("off", precision):
        torch.manual_seed(0)
        runs.append(fit(network, images, masks, 2, mixed_precision=choice)[1])
    assert runs[0][0] != runs[1][0] == pytest.approx(runs[0][0], rel=0.05)
    assert np.isfinite(runs[1]).all()


# DPU-Former has the most kinds of operator. Each network's own graphs are held to its record in test_shipped.py.
@pytest.mark.parametrize(
    "network",
    [pytest.param(one, marks=() if one.name == "dpuformer" else pytest.mark.slow) for one in EDGE],
    ids=str,
)
def test_it_takes_the_whole_way_at_a_size_that_is_not_square(network, tmp_path, request):
    images, _ = batch_of([scene.draw() for scene in scenes(6)], (96, 160))
    module = Probability(edgesod.create_model(network.name))
    real = images.contiguous().numpy()
    batches = [real[:2], real[2:4], np.stack([real[4], np.full_like(real[0], 0.3)])]
    expected = np.concatenate([eager(module, batch) for batch in batches])
    assert expected.min() < 0.1 < 0.9 < expected.max()
    model = compiled(module, batches[0])
    calibration = Calibration(calibrate(model, batches), "mse")
    for precision in ("fp32", "fp16", "int8"):
        for target in TARGETS:
            result = lower(model, target, precision, calibration)
            assert "DFT" not in op_types(result.judged)
            actual = np.concatenate(list(map(result.backend(), batches)))
            if precision == "fp32":
                assert np.percentile(np.abs(actual - expected), 99.9, axis=(1, 2, 3)).max() <= 1e-3
            else:
                assert distances(expected, actual)[:5].mean() <= {"fp16": 0.01, "int8": 0.1}[precision]
    assert len(lint_tensorrt(result.judged)) == result.facts["int8_layers"] > 50
    (tmp_path / "native").write_bytes(serialise(result.judged))
    build_in_tensorrt(tmp_path / "native")
    plugins = check_plugin_nodes(result.graphs["tensorrt.onnx"], request.getfixturevalue("kernel_library"), tmp_path)
    assert set(plugins) == PLUGINS.get(network.name, set())
