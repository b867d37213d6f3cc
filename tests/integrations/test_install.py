import functools
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import fastload
from tests.helpers.oracle import assert_same, run_epochs, seed_all
from tests.helpers.sample_data import FaultyDataset, RandomDataset
from tests.integrations.iterator_checks import count_fastload_batches


@pytest.fixture(autouse=True)
def uninstall_after_test():
    yield
    fastload.uninstall()


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_install_applies_to_subclasses_and_existing_loaders(arguments):
    class CustomDataLoader(DataLoader):
        pass

    runs, loaders = [], [CustomDataLoader(RandomDataset(6), 2, True, **arguments) for _ in range(2)]
    for loader, set_patch_state in zip(loaders, (fastload.install, fastload.uninstall), strict=True):
        set_patch_state(), set_patch_state()
        seed_all(0)
        runs.append(run_epochs(loader))
    assert_same(*runs)
    assert [count_fastload_batches(loader) for loader in loaders] == [9, 0]


def test_options_apply_and_are_checked():
    fastload.install(on_error="replace")
    assert len(list(DataLoader(FaultyDataset(8, 1, OSError), 2))) == 4
    with pytest.raises(TypeError, match="Unknown options: batch_size"):
        fastload.install(batch_size=3)


def test_unsupported_loader_falls_back_to_torch(caplog):
    fastload.install()
    loader = DataLoader(data.datapipes.iter.IterableWrapper(range(3)))
    assert len(list(loader)) == len(list(loader)) == 3
    assert caplog.text.count("iterator: DataPipes") == 1


def test_missing_private_torch_api_falls_back_with_one_warning():
    script = (
        "import torch; del torch._tensor._rebuild_from_type_v2; import fastload;"
        "loader = fastload.DataLoader(range(4), None);"
        "print(sum(loader), sum(loader), type(iter(loader)).__name__)"
    )
    result = subprocess.run(
        [sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["6", "6", "_SingleProcessDataLoaderIter"]
    assert result.stderr.count("lacks torch._tensor._rebuild_from_type_v2") == 1


SCRIPT = """
import sys, time
assert "torch" not in sys.modules
import torch

class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index

def main():
    loader = torch.utils.data.DataLoader(Squares(), None, num_workers=1, multiprocessing_context=sys.argv[1])
    print(sys.argv[1:], sum(loader), flush=True)

if __name__ == "__main__":
    main()
    time.sleep(600 * ("--wait" in sys.argv))
    sys.exit(7)
"""


def start_run_command(tmp_path, *arguments):
    (tmp_path / "train.py").write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, "-m", "fastload", "run", *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_run_passes_arguments_and_status_through_and_reports(tmp_path):
    process = start_run_command(tmp_path, "train.py", "spawn", "--gpu-decode", "--", "-m")
    output, errors = process.communicate()
    assert (process.returncode, output) == (7, "['spawn', '--gpu-decode', '--', '-m'] 14\n")
    assert errors.count("fastload report: DataLoader over Squares") == 1 and "Bottleneck" in errors


def test_run_a_module_and_ctrl_c(tmp_path):
    process = start_run_command(tmp_path, "-m", "train", "fork", "--wait")
    process.stdout.readline()
    os.kill(process.pid, signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGINT and "KeyboardInterrupt" in errors and "Bottleneck" in errors


def test_loader_with_custom_iterator_is_logged_once(caplog):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    fastload.install()
    loader = stateful.StatefulDataLoader(range(6), 2)
    assert len(list(loader)) == len(list(loader)) == 3 == len(list(DataLoader(range(6), 2)))
    assert [record.getMessage().partition(":")[0] for record in caplog.records] == [
        "A StatefulDataLoader uses torch's iterator"
    ]
    assert "does not support this loader" in str(fastload.report(loader))


def test_block_shuffle_warns_about_an_unsupported_sampler():
    fastload.install(block_shuffle=True)
    with pytest.warns(UserWarning, match="WeightedRandomSampler is not replaced"):
        iter(DataLoader(range(6), sampler=data.WeightedRandomSampler([1, 2], 6)))
    with warnings.catch_warnings(action="error"):
        iter(DataLoader(range(6), sampler=data.DistributedSampler(range(6), 2, 0, shuffle=False)))


def test_third_party_iterator_patch_survives_uninstall(monkeypatch):
    iterator_class, init_calls = torch.utils.data.dataloader._BaseDataLoaderIter, []
    fastload.install()
    with monkeypatch.context() as patch:
        fastload_init = iterator_class.__init__
        wrapper = functools.wraps(fastload_init)(
            lambda iterator, loader: init_calls.append(fastload_init(iterator, loader))
        )
        patch.setattr(iterator_class, "__init__", wrapper)
        fastload.uninstall()
        assert len(list(torch.utils.data.DataLoader(range(3)))) == 3 and len(init_calls) == 1
    fastload.uninstall()
    assert iterator_class.__init__.__module__ == iterator_class.__module__
