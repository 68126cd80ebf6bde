"""DQN and SAC: what they learn, and how fast they replay. The page is docs/replay.md."""
