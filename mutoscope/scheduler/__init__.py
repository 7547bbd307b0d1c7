"""Job scheduling. The SQL table is the truth; a Celery message only wakes a worker."""
