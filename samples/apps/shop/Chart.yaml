apiVersion: v2
name: shop
description: A web server that answers with its own name.
version: 0.1.0
