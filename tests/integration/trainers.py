"""A Lightning run that records its batches."""

import lightning
import torch
from torch.utils._pytree import tree_map

from tritonops.data import DeviceDataLoader


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.seen.append(tree_map(torch.Tensor.tolist, batch))
        return self.weight**2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_lightning(make_loader, folder=None, resume=None, *, every=None, validates=False, **options):
    """The batches of one `fit`. It saves in `folder` as by default, or after `every` step."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every
    )
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=[saver] if every else [],
        enable_checkpointing=folder is not None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"devices": 1} | options,
    )
    model, validation = Recorder(make_loader), DeviceDataLoader(torch.arange(4), 2)
    trainer.fit(model, val_dataloaders=validation if validates else None, ckpt_path=resume)
    return model.seen
