image: traefik/whoami:v1.11
replicas: 1
title: Dev shop
