apiVersion: v2
name: berth-fleet
description: A hub that places what is applied to it onto member clusters
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
