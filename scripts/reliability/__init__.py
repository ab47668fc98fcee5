"""The parts of scripts/campaign.py and scripts/soak.py."""
