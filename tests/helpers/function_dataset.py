"""A dataset whose samples come from a function."""


class CallableDataset:
    def __init__(self, create_sample, count=6):
        self.create_sample, self.count = create_sample, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.create_sample(index)
