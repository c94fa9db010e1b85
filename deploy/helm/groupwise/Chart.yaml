apiVersion: v2
name: groupwise
description: GRPO training on KubeRay, with a REST service for run status
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
