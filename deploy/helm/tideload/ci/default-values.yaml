# Only what is required.
image: { repository: registry.example/tideload }
