"""What `fastrnn bench` shares with the repository's benchmarks: shapes, arms and timing."""
