"""The worker pool, its protocol and shared memory, and the executors that submit tasks."""
