"""A job's saved clips. They belong to the job, so that its next attempt finds them."""

from mutoscope.scheduler.storage import Storage


class JobClips:
    def __init__(self, storage: Storage, job_id: str) -> None:
        self.key = f"{job_id}/clips"
        self._storage = storage

    def load(self, name: str) -> bytes | None:
        return self._storage.find(f"{self.key}/clip-{name}.npz")

    def save(self, name: str, data: bytes) -> None:
        self._storage.put(f"{self.key}/clip-{name}.npz", data)
