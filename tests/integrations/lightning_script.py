"""A Lightning module that records its batches. Run as a script, it trains with DDP on two ranks."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

import fastload
from tests.helpers.sample_data import RandomDataset

QUIET_TRAINER_ARGUMENTS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


class RandomValueDataset(RandomDataset):
    def __getitem__(self, index):
        return index, torch.rand(())


class BatchRecordingModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.recorded_batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, _):
        self.recorded_batches.append([self.current_epoch, *(field.tolist() for field in batch)])
        return self.weight * batch[1].sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main(root):
    torch.multiprocessing.set_start_method("fork")
    runs = {}
    for name, loader_class, options in (
        ("torch", DataLoader, {}),
        ("fastload", fastload.FastDataLoader, {}),
        ("blocks", fastload.FastDataLoader, {"block_shuffle": True}),
    ):
        lightning.seed_everything(0, workers=True)
        module = BatchRecordingModule()
        trainer = lightning.Trainer(
            max_epochs=2, devices=2, strategy="ddp", enable_checkpointing=False, **QUIET_TRAINER_ARGUMENTS
        )
        trainer.fit(module, loader_class(RandomValueDataset(24), 4, shuffle=True, num_workers=1, **options))
        runs[name] = {
            "seen": module.recorded_batches,
            "report": fastload.report(trainer.train_dataloader).to_dict(),
        }
    (root / f"rank{trainer.global_rank}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
