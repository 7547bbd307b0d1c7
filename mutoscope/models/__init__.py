"""What each checkpoint is and can do, known without torch."""
