apiVersion: v2
name: tideload
description: Tideload's schedulers and workers, on a PostgreSQL and a RabbitMQ that you provide
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
