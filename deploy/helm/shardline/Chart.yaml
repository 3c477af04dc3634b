apiVersion: v2
name: shardline
description: Serves a language model across one or more devices
type: application
version: 0.1.0
appVersion: 0.1.0
# For the label that tells a StatefulSet's pod its number.
kubeVersion: ">=1.28.0-0"
