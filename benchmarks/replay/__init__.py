"""DQN and SAC: what they learn, and how fast they replay. The report is results/replay.md."""
