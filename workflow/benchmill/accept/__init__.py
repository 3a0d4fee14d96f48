"""Accept a cluster: `fleet`, its pass marks, and SuperBench's rules."""
