"""Everything that the API and the workers share."""

from mutoscope.scheduler.bell import Bell, celery_app
from mutoscope.scheduler.database import open_database
from mutoscope.scheduler.jobs import Jobs
from mutoscope.scheduler.keys import Keys
from mutoscope.scheduler.storage import Storage
from mutoscope.scheduler.workers import Workers
from mutoscope.settings import Settings


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings)
        self.jobs = Jobs(self.database, settings.lease_seconds, settings.max_attempts)
        self.keys = Keys(self.database)
        self.workers = Workers(self.database, settings.lease_seconds)
        self.storage = Storage(settings.storage_url or str(settings.data_dir.absolute() / "videos"))
        self.celery = celery_app(settings)
        self.bell = Bell(self.celery)
