"""Run by test_distributed.py under torchrun: trains on a pack, from the start and from checkpoints."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

import fastload


class LabelRecordingModel(torch.nn.Linear):
    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": super().forward(labels[:, None].float()).sum()}


def run_trainer(root, run_name, checkpoint=None):
    model = LabelRecordingModel(1, 1)
    model.seen = []
    settings = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "save_steps": 3,
        "ddp_backend": "gloo",
    }
    arguments = transformers.TrainingArguments(
        root / run_name,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **settings,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=fastload.PackedImageFolder(root / "pack", lambda _: 0),
        data_collator=lambda rows: {"labels": torch.tensor([label for _, label in rows])},
    )
    trainer.train(checkpoint and str(root / checkpoint))
    paths = fastload.report(trainer).to_dict()["fast_paths"]
    return {"seen": model.seen, "blocks": paths.get("Block shuffle")}


if __name__ == "__main__":
    fastload.install()
    root = Path(sys.argv[1])
    runs = [
        run_trainer(root, "whole"),
        *(run_trainer(root, "rest", f"whole/checkpoint-{step}") for step in (3, 12)),
    ]
    (root / f"rank{os.environ['RANK']}.json").write_text(json.dumps(runs))
