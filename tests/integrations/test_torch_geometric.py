"""Tests torch_geometric's loaders, which collate graphs into one graph."""

import pytest
import torch

import fastload
from tests.integrations.install_comparison import SharedFileCountingCollate, assert_same_under_install

NODE_COUNT = 40


@pytest.fixture
def geometric():
    """Imports torch_geometric lazily, since it would slow down test collection."""
    return pytest.importorskip("torch_geometric")


def create_graph(geometric, number):
    """Only a batch's `x` is large enough to use shared memory. Graph 0 has no edges."""
    nodes = NODE_COUNT + number
    edges = torch.randint(nodes, (2, 7 * number))
    return geometric.data.Data(torch.rand(nodes, 128), edges, y=torch.tensor(number), name=f"graph {number}")


def create_dense_graph(geometric, number):
    return geometric.data.Data(
        torch.rand(NODE_COUNT, 128), adj=torch.rand(NODE_COUNT, NODE_COUNT), y=torch.tensor([number])
    )


def create_hetero_graph(geometric, number):
    data = geometric.data.HeteroData()
    data["paper"].x, data["author"].x = torch.rand(NODE_COUNT + number, 128), torch.rand(3, 2)
    data["author", "writes", "paper"].edge_index = torch.randint(3, (2, number))
    return data


def add_noise(data):
    for store in data.node_stores:
        store.x = store.x + torch.rand(1)
    return data


def create_in_memory_dataset(geometric, create_data):
    """Creates a dataset whose graphs are slices of a few large tensors."""
    dataset = geometric.data.InMemoryDataset(transform=add_noise)
    dataset.data, dataset.slices = dataset.collate([create_data(geometric, number) for number in range(8)])
    return dataset


def describe_batch(batch):
    if isinstance(batch, list):
        return list(map(describe_batch, batch))
    graphs = batch.to_data_list() if any("ptr" in store for store in batch.stores) else []
    return type(batch).__name__, batch.to_dict(), describe_batch(graphs)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("loader", "create_data", "options"),
    [
        ("DataLoader", create_graph, {"follow_batch": ["x"]}),
        ("DataLoader", create_hetero_graph, {}),
        ("DataListLoader", create_graph, {}),
        ("DenseDataLoader", create_dense_graph, {}),
    ],
)
def test_batches_and_rng_states_match_torch_geometric(geometric, loader, create_data, options, workers):
    def create_loader():
        loader_class = getattr(geometric.loader, loader)
        return loader_class(
            create_in_memory_dataset(geometric, create_data), 3, shuffle=True, num_workers=workers, **options
        )

    epochs, _ = assert_same_under_install(create_loader, describe_batch)
    assert [len(batches) for batches in epochs] == [3, 3, 3]


@pytest.mark.parametrize("filters_in_workers", [False, True])
def test_node_loader_matches_torch_geometric(geometric, filters_in_workers):
    """Covers NeighborLoader, a NodeLoader whose sampler requires a compiled extension."""

    class RandomNodeSampler(geometric.sampler.BaseSampler):
        sample_from_edges = None

        def sample_from_nodes(self, seeds):
            nodes, edges = torch.cat([seeds.node, torch.randint(NODE_COUNT, (60,))]), torch.arange(3)
            return geometric.sampler.SamplerOutput(
                nodes, edges, edges, edges, metadata=(seeds.input_id, None)
            )

    def create_loader():
        options = {"batch_size": 16, "num_workers": 2, "filter_per_worker": filters_in_workers}
        return geometric.loader.NodeLoader(
            create_graph(geometric, 1), RandomNodeSampler(), shuffle=True, **options
        )

    assert_same_under_install(create_loader, describe_batch)


def test_collation_creates_no_file_in_dev_shm(geometric):
    graphs = create_in_memory_dataset(geometric, create_graph)
    collate = SharedFileCountingCollate(geometric.loader.DataLoader(graphs).collate_fn)
    assert [
        file_count for _, file_count in fastload.DataLoader(graphs, 4, num_workers=1, collate_fn=collate)
    ] == [0, 0]
