"""Lightning, which starts its own processes and takes the backend by name.

python with_lightning.py
"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import sdmacoll.torch  # noqa: F401  (it registers the name)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        weights = self.all_gather(self.layer.weight.detach())
        assert (weights == weights[0]).all()
        self.print(f"{len(weights)} ranks agree: {torch.distributed.group.WORLD.stats()}")


strategy = DDPStrategy(process_group_backend="sdmacoll")
trainer = lightning.Trainer(devices=2, strategy=strategy, max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 4), 8))
