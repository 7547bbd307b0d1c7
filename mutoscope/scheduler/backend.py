"""Everything that the API and the workers share."""

from mutoscope.errors import RequestError
from mutoscope.scheduler.bell import Bell, celery_app
from mutoscope.scheduler.database import Database
from mutoscope.scheduler.jobs import Jobs
from mutoscope.scheduler.keys import Keys
from mutoscope.scheduler.storage import Storage
from mutoscope.scheduler.workers import Workers
from mutoscope.settings import Settings


class Backend:
    def __init__(self, settings: Settings) -> None:
        folder = settings.data_dir.absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RequestError(f"cannot use {folder} as the data folder: {error.strerror}") from None
        self.settings = settings
        self.database = Database(settings.database_url or folder / "jobs.sqlite", settings.database_timeout_seconds)
        self.database.migrate()
        self.jobs = Jobs(self.database, settings.lease_seconds, settings.max_attempts)
        self.keys = Keys(self.database)
        self.workers = Workers(self.database, settings.lease_seconds)
        self.storage = Storage(settings.storage_url or str(folder / "videos"))
        self.celery = celery_app(settings)
        self.bell = Bell(self.celery)
