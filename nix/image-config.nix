# How a container of the image starts, read from the end of the Containerfile.
# It uses builtins alone, so that the tests can start one the same way without nixpkgs.
let
  inherit (builtins)
    concatMap
    elemAt
    filter
    fromJSON
    head
    isString
    listToAttrs
    match
    readFile
    split
    ;

  shared = elemAt (split "\n# nix/image-config.nix reads the rest" (readFile ../Containerfile)) 2;
  lines = filter isString (split "\n" shared);

  # The groups of each line that matches.
  every = pattern: filter (groups: groups != null) (map (match pattern) lines);
  arguments = instruction: concatMap (groups: groups) (every "${instruction} (.*)");
  argument = instruction: head (arguments instruction);
  nanoseconds = option: 1000000000 * fromJSON (head (head (every "HEALTHCHECK.* --${option}=([0-9]+)s .*")));
in
{
  Entrypoint = fromJSON (argument "ENTRYPOINT");
  User = argument "USER";
  WorkingDir = argument "WORKDIR";
  Volumes.${argument "VOLUME"} = { };
  ExposedPorts.${argument "EXPOSE"} = { };
  StopSignal = argument "STOPSIGNAL";
  Env = arguments "ENV";
  Healthcheck = {
    Test = [ "CMD" ] ++ fromJSON (argument "HEALTHCHECK .* CMD");
    Interval = nanoseconds "interval";
    Timeout = nanoseconds "timeout";
    StartPeriod = nanoseconds "start-period";
  };
  Labels = listToAttrs (
    map (groups: {
      name = head groups;
      value = elemAt groups 1;
    }) (every "LABEL ([^=]+)=(.*)")
  );
}
