"""What both conversions share: the job, its proof, replay, statistics, metrics and the journal."""
