# This sets Envoy up to do only TLS, HTTP/2 and identity headers. The benchmark fills in the words between @ signs.
# Its guide to benchmarking advises no statistics, no request ids, no circuit breakers and one worker for each core.
stats_config:
  stats_matcher: {reject_all: true}
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: @LISTEN_PORT@}
      enable_reuse_port: false
      filter_chains:
        - transport_socket:
            name: tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              require_client_certificate: true
              # No client resumes a session, so Envoy need not spend time on making tickets.
              disable_stateless_session_resumption: true
              disable_stateful_session_resumption: true
              common_tls_context:
                alpn_protocols: [h2]
                tls_certificates:
                  - certificate_chain: {filename: "@PKI@/apiserver.crt"}
                    private_key: {filename: "@PKI@/apiserver.key"}
                validation_context:
                  trusted_ca: {filename: "@PKI@/ca.crt"}
          filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: apiserver
                codec_type: HTTP2
                generate_request_id: false
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: apiservers, timeout: 0s}
                      # Parsing the subject would need a script, so Envoy forwards it whole.
                      request_headers_to_add:
                        - header: {key: x-remote-user, value: "%DOWNSTREAM_PEER_SUBJECT%"}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                        - header: {key: x-remote-group, value: "system:nodes"}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      dynamic_stats: false
                      suppress_envoy_headers: true
  clusters:
    - name: apiservers
      circuit_breakers:
        thresholds:
          - {max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {max_concurrent_streams: 100}
      load_assignment:
        cluster_name: apiservers
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: @BACKEND_PORT@}
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2]
            tls_params: {tls_maximum_protocol_version: TLSv1_3}
            tls_certificates:
              - certificate_chain: {filename: "@PKI@/front-proxy-client.crt"}
                private_key: {filename: "@PKI@/front-proxy-client.key"}
            validation_context:
              trusted_ca: {filename: "@PKI@/ca.crt"}
