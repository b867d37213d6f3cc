"""Under real frameworks, fastload produces the batches, and they equal those of an unpatched run."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import fastload
from fastload.samplers.lookahead import predict_indices
from tests.helpers.oracle import assert_same, run_epochs, seed_all
from tests.helpers.sample_data import RandomDataset
from tests.integrations.iterator_checks import count_fastload_batches

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_install_changes_nothing(run_script):
    """`run_script` returns its batches and the loaders that produced them."""
    runs = []
    for set_patch_state in (fastload.install, fastload.uninstall):
        set_patch_state()
        try:
            seed_all(0)
            batches, loaders = run_script()
            assert all(
                bool(count_fastload_batches(loader)) == (set_patch_state is fastload.install)
                for loader in loaders
            )
        finally:
            fastload.uninstall()
        runs.append(batches)
    assert runs[0]
    assert_same(*runs)


@pytest.mark.timeout(600)  # each rank imports Lightning, one after the other
def test_lightning_ddp_with_its_injected_sampler(tmp_path, request):
    pytest.importorskip("lightning")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(request.config.rootpath)}
    command = [sys.executable, "-m", "tests.integrations.lightning_script", str(tmp_path)]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    rank_results = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for runs in rank_results:
        assert runs["fastload"]["seen"] == runs["torch"]["seen"] != runs["blocks"]["seen"]
        assert sum(epoch["batches"] for epoch in runs["fastload"]["report"]["epochs"]) == 6
        assert runs["blocks"]["report"]["fast_paths"]["Block shuffle"] == "on"
    for epoch in range(2):
        steps = [
            indices
            for runs in rank_results
            for step_epoch, indices, _ in runs["blocks"]["seen"]
            if step_epoch == epoch
        ]
        assert sorted(index for indices in steps for index in indices) == list(range(24))


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_resumes_from_every_step(tmp_path, workers):
    lightning = pytest.importorskip("lightning")
    from tests.integrations.lightning_script import (
        QUIET_TRAINER_ARGUMENTS,
        BatchRecordingModule,
        RandomValueDataset,
    )

    def fit_model(checkpoint=None):
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / str(bool(checkpoint)), "{step}", every_n_train_steps=1, save_top_k=-1
        )
        module, loader = (
            BatchRecordingModule(),
            fastload.ResumableDataLoader(RandomValueDataset(12), 4, True, num_workers=workers),
        )
        lightning.Trainer(max_epochs=3, callbacks=[checkpoint_callback], **QUIET_TRAINER_ARGUMENTS).fit(
            module, loader, ckpt_path=checkpoint
        )
        assert count_fastload_batches(loader) == len(module.recorded_batches)
        return [step[1:] for step in module.recorded_batches]

    uninterrupted = fit_model()
    for step in range(1, 8):
        assert fit_model(tmp_path / f"False/step={step}.ckpt") == uninterrupted[step:], step


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["local", "persistent"]
)
@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 3},
        {"max_steps": 12},
        {"max_epochs": 3, "limit_train_batches": 3},
        {"max_steps": 9, "limit_train_batches": 3},
    ],
    ids=repr,
)
def test_lightning_resumes_from_an_epochs_end(tmp_path, limits, validates, workers):
    lightning = pytest.importorskip("lightning")
    from tests.integrations.lightning_script import (
        QUIET_TRAINER_ARGUMENTS,
        BatchRecordingModule,
        RandomValueDataset,
    )

    def fit_model(checkpoint=None):
        seed_all(0)
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / str(bool(checkpoint)), "{epoch}", save_top_k=-1
        )
        module, loader = (
            BatchRecordingModule(),
            fastload.ResumableDataLoader(RandomValueDataset(16), 4, True, **workers),
        )
        trainer = lightning.Trainer(**limits, callbacks=[checkpoint_callback], **QUIET_TRAINER_ARGUMENTS)
        trainer.fit(module, loader, DataLoader(range(2)) if validates else None, ckpt_path=checkpoint)
        return module.recorded_batches

    uninterrupted = fit_model()
    assert fit_model(tmp_path / "False/epoch=0.ckpt") == uninterrupted[len(uninterrupted) // 3 :]


@pytest.mark.parametrize("batch_size", [2, 8, 24])
def test_lightning_resumes_mid_epoch_with_another_batch_size(tmp_path, batch_size):
    lightning = pytest.importorskip("lightning")
    from tests.integrations.lightning_script import (
        QUIET_TRAINER_ARGUMENTS,
        BatchRecordingModule,
        RandomValueDataset,
    )

    def fit_model(batch_size, checkpoint=None):
        directory = tmp_path / str(bool(checkpoint))
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
            directory, "{step}", every_n_train_steps=5, save_top_k=-1
        )
        module, loader = (
            BatchRecordingModule(),
            fastload.ResumableDataLoader(RandomValueDataset(48), batch_size, True),
        )
        lightning.Trainer(max_epochs=2, callbacks=[checkpoint_callback], **QUIET_TRAINER_ARGUMENTS).fit(
            module, loader, ckpt_path=checkpoint
        )
        return module.recorded_batches

    steps = fit_model(4)[:5] + fit_model(batch_size, tmp_path / "False/step=5.ckpt")
    for epoch in range(2):
        assert sorted(
            index for step_epoch, indices, _ in steps if step_epoch == epoch for index in indices
        ) == list(range(48))


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("block_shuffle", [True, False])
def test_fast_loader_rebuilt_by_accelerate_preserves_its_order(installed, block_shuffle):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    loader = fastload.FastDataLoader(range(640), 8, True, block_shuffle=block_shuffle)
    if installed:
        fastload.install(block_shuffle=not block_shuffle)
    try:
        runs = []
        for candidate_loader in (
            loader,
            accelerate.skip_first_batches(loader, 4),
            accelerate.Accelerator(cpu=True).prepare(loader),
        ):
            seed_all(0)
            runs.append(list(candidate_loader))
    finally:
        fastload.uninstall()
    assert_same([runs[0][4:], runs[0]], runs[1:])
    assert (
        not count_fastload_batches(torch_loader := DataLoader(range(4)))
        and list(torch_loader)
        and not count_fastload_batches(torch_loader)
    )


@pytest.mark.parametrize("stateful", [False, True])
def test_rebuilt_loader_warns_if_it_cannot_preserve_the_order(stateful, caplog):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    prepare = functools.partial(accelerate.data_loader.prepare_data_loader, use_stateful_dataloader=stateful)
    with pytest.warns(RuntimeWarning, match="rebuilt from a ResumableDataLoader"):
        list(prepare(fastload.ResumableDataLoader(range(8), 2, True)))
    list(prepare(fastload.FastDataLoader(range(8), 2, True, block_shuffle=True)))
    assert ("StatefulDataLoader uses torch's iterator" in caplog.text) == stateful


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_block_shuffle_under_accelerates_samplers(world_size, split, seedable):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    rows, orders = range(20_003), []
    fastload.install(block_shuffle=True)
    try:
        for rank in range(world_size):
            settings = {"split_batches": split, "use_seedable_sampler": seedable, "put_on_device": False}
            runs = []
            for skipped in (0, 5):
                seed_all(0)
                loader = accelerate.data_loader.prepare_data_loader(
                    DataLoader(rows, 24, True), None, world_size, rank, **settings
                )
                loader = accelerate.skip_first_batches(loader, skipped) if skipped else loader
                runs.append([batch.tolist() for batch in loader])
                assert fastload.report(loader).to_dict()["fast_paths"]["Block shuffle"] == "on"
            assert runs[1] == runs[0][5:] != [batch.tolist() for batch in loader]
            orders.append(runs[0])
    finally:
        fastload.uninstall()
    indices_by_rank = [{index for batch in order for index in batch} for order in orders]
    assert (
        set().union(*indices_by_rank) == set(rows)
        and sum(map(len, indices_by_rank)) < len(rows) + 24 * world_size
    )
    assert len(set(map(len, orders))) == 1
    # blocks are not split across ranks
    assert all(
        sum(index + 1 in rank_indices for index in rank_indices) > 0.9 * len(rank_indices)
        for rank_indices in indices_by_rank
    )


def test_accelerate_batches_match_torch():
    accelerate = pytest.importorskip("accelerate")

    def run_script():
        loader = accelerate.Accelerator(cpu=True).prepare(
            DataLoader(RandomDataset(12), 2, True, num_workers=1)
        )
        skipping = accelerate.skip_first_batches(loader, 2)
        return [*run_epochs(loader, 2), list(skipping)], [loader, skipping]

    assert_install_changes_nothing(run_script)


@pytest.mark.parametrize("seedable", [False, True])
def test_read_ahead_predicts_indices_of_accelerate_shards(seedable):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    pytest.importorskip("accelerate").Accelerator(cpu=True)
    loader = prepare(
        DataLoader(range(50), 4, True), num_processes=2, process_index=1, use_seedable_sampler=seedable
    )
    predicted = [
        index for chunk in predict_indices(loader.batch_sampler, True).chunks for index in chunk.indices
    ]
    assert predicted == [index for batch in loader.batch_sampler for index in batch]


def test_transformers_trainer_batches_match_torch(tmp_path):
    transformers = pytest.importorskip("transformers")

    class DictDataset(RandomDataset):
        def __getitem__(self, index):
            return {"x": torch.rand(2), "labels": index}

    class RecordingModel(torch.nn.Linear):
        def forward(self, x, labels):
            self.seen.append((x, labels))
            return {"loss": super().forward(x).sum()}

    def run_script():
        model = RecordingModel(2, 1)
        model.seen = []
        settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "dataloader_num_workers": 1}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **settings
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=DictDataset(12))
        trainer.train()
        return model.seen, [trainer.callback_handler.train_dataloader]

    assert_install_changes_nothing(run_script)


@pytest.mark.parametrize("use_prefetcher", [False, True])
def test_timm_batches_match_torch(photo_directory, use_prefetcher):
    create_loader = pytest.importorskip("timm.data").create_loader

    def run_script():
        settings = {"use_prefetcher": use_prefetcher, "num_workers": 1, "device": torch.device("cpu")}
        loader = create_loader(ImageFolder(photo_directory), (3, 32, 32), 4, is_training=True, **settings)
        return run_epochs(loader, 2), [loader]

    assert_install_changes_nothing(run_script)
