# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_wakegate_global_optspecs
    string join \n h/help V/version
end

function __fish_wakegate_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_wakegate_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_wakegate_using_subcommand
    set -l cmd (__fish_wakegate_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c wakegate -n "__fish_wakegate_needs_command" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_needs_command" -s V -l version -d 'Print version'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "run" -d 'Proxy all paths to one command or upstream, without a config file'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "serve" -d 'Run the gateway from a config file'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "reload" -d 'Make a running gateway reload its config, and fail if it rejects the config'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "check" -d 'Validate a config file, and print its limits, routes and rules'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "status" -d 'Print the function states, wakes and refusals of a running gateway'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "replay" -d 'Simulate a config against access logs, without starting any function'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "schema" -d 'Print the JSON Schema of the config file'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "completions" -d 'Print a shell completion script'
complete -c wakegate -n "__fish_wakegate_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l listen -d 'Listen address; repeatable' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l upstream -d 'Proxy to this URL instead of running a command' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l upstream-host -d 'Send this Host header to the function, and use it as the TLS server name' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l idle-timeout -d 'Idle time before the function is stopped; 0s disables it [default for a command: 5m]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l wake-timeout -d 'Maximum time from start to readiness [default: 2m]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l ready-path -d 'Readiness probe path, which must return 2xx or 3xx [default: a TCP connect probe]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l wake-on -d 'Which requests wake the function: request, browser or click' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l protocol -d 'Upstream protocol: http1, or http2 for gRPC' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l trusted-proxy -d 'Trust X-Forwarded-For from this network; repeatable' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l exempt -d 'Exempt this network from rate limits and per-client limits; repeatable' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l admin -d 'Serve the status page and metrics on this loopback address' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l rate-per-min -d 'Bucket refill rate in tokens per minute; 0 disables it [default: 3000, or 1200 if the burst is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l burst -d 'Bucket capacity in tokens [default: 10000, or the rate if the rate is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l key -d 'Bucket key: clientIP or function [default: clientIP]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l max-body-bytes -d 'Maximum request body size; 0 disables the limit [default: 10MiB]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l max-in-flight -d 'Maximum concurrent requests; 0 disables the limit [default: 1024]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l max-keys -d 'Maximum buckets per table [default: 1000000]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l log-format -d 'Format of the log on standard error' -r -f -a "text\t''
json\t''"
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -l log-level -d 'Minimum severity to log: info, warn or error' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand run" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -s c -l config -d 'Path of the config file' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l rate-per-min -d 'Bucket refill rate in tokens per minute; 0 disables it [default: 3000, or 1200 if the burst is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l burst -d 'Bucket capacity in tokens [default: 10000, or the rate if the rate is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l key -d 'Bucket key: clientIP or function [default: clientIP]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l max-body-bytes -d 'Maximum request body size; 0 disables the limit [default: 10MiB]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l max-in-flight -d 'Maximum concurrent requests; 0 disables the limit [default: 1024]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l max-keys -d 'Maximum buckets per table [default: 1000000]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l control-socket -d 'Create this Unix socket for `wakegate reload`' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l log-format -d 'Format of the log on standard error' -r -f -a "text\t''
json\t''"
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -l log-level -d 'Minimum severity to log: info, warn or error' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand serve" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand reload" -l control-socket -d 'The --control-socket of `wakegate serve`' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand reload" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -s c -l config -d 'Path of the config file' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l rate-per-min -d 'Bucket refill rate in tokens per minute; 0 disables it [default: 3000, or 1200 if the burst is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l burst -d 'Bucket capacity in tokens [default: 10000, or the rate if the rate is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l key -d 'Bucket key: clientIP or function [default: clientIP]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l max-body-bytes -d 'Maximum request body size; 0 disables the limit [default: 10MiB]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l max-in-flight -d 'Maximum concurrent requests; 0 disables the limit [default: 1024]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -l max-keys -d 'Maximum buckets per table [default: 1000000]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand check" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand status" -s c -l config -d 'Read the [admin] address and token from this config file' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand status" -l admin -d 'Address of the admin listener' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand status" -l token -d 'Admin token' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand status" -l json -d 'Print /status.json unmodified'
complete -c wakegate -n "__fish_wakegate_using_subcommand status" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l html -d 'Also write the report as a self-contained HTML page with plots' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l pattern -d 'Parse each line with this regular expression instead of the built-in formats. It needs the named groups time, client, and path or request' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l caddy-duration-unit -d 'The unit of integer durations in Caddy\'s logs [default: inferred]' -r -f -a "s\t''
ms\t''
ns\t''"
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -s c -l config -d 'Path of the config file' -r -F
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l rate-per-min -d 'Bucket refill rate in tokens per minute; 0 disables it [default: 3000, or 1200 if the burst is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l burst -d 'Bucket capacity in tokens [default: 10000, or the rate if the rate is set]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l key -d 'Bucket key: clientIP or function [default: clientIP]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l max-body-bytes -d 'Maximum request body size; 0 disables the limit [default: 10MiB]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l max-in-flight -d 'Maximum concurrent requests; 0 disables the limit [default: 1024]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l max-keys -d 'Maximum buckets per table [default: 1000000]' -r
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l json -d 'Print the report as JSON'
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -l suggest -d 'Suggest limits and an idle timeout'
complete -c wakegate -n "__fish_wakegate_using_subcommand replay" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand schema" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand completions" -s h -l help -d 'Print help'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "run" -d 'Proxy all paths to one command or upstream, without a config file'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "serve" -d 'Run the gateway from a config file'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "reload" -d 'Make a running gateway reload its config, and fail if it rejects the config'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "check" -d 'Validate a config file, and print its limits, routes and rules'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "status" -d 'Print the function states, wakes and refusals of a running gateway'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "replay" -d 'Simulate a config against access logs, without starting any function'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "schema" -d 'Print the JSON Schema of the config file'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "completions" -d 'Print a shell completion script'
complete -c wakegate -n "__fish_wakegate_using_subcommand help; and not __fish_seen_subcommand_from run serve reload check status replay schema completions help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
