"""What our server and FastDeploy's share of OpenAI's protocol: errors, limits and the reading of a body."""
