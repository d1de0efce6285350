"""From football-data.co.uk match results to standings."""
