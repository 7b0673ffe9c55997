apiVersion: v2
name: berth
description: Decides where Kubernetes pods run, and launches the nodes for them
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
