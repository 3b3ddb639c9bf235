"""The loader and the layer under Lightning and under torchrun."""

import pytest
import torch

from tests.support import R, run_python
from tritonops.data import DeviceDataLoader


@pytest.mark.parametrize("stop", [6, 8])
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_with_the_same_batches(tmp_path, stop):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(batch["x"].tolist())
            return (self.weight - batch["x"][0]) ** 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(seed, checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        model, loader = Model(), DeviceDataLoader({"x": R(12)}, 3, True, seed=seed)
        trainer = lightning.Trainer(max_epochs=3, devices=1, callbacks=saver, **quiet)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return model

    unbroken = fit(1)
    resumed = fit(2, tmp_path / f"step={stop}.ckpt")
    assert len(unbroken.seen) == 12 and resumed.seen == unbroken.seen[stop:]
    assert resumed.weight.equal(unbroken.weight)


def test_two_ranks(tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    run_python(*launcher, "-m", "tests.two_ranks", tmp_path, TRITON_INTERPRET=None)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert sorted(first["rows"] + second["rows"]) == list(range(37))
    for rank in (first, second):
        assert sorted(rank["cached"]) == sorted(rank["rows"]) != rank["rows"]
        assert set(rank["replayed"]) <= set(rank["rows"]) and rank["alone"] == 37
    assert first["weight"].equal(second["weight"]) and not first["weight"].equal(first["initial"])
