"""Has scapy compute the ICRC of every IPv4 RoCE packet in a capture, and prints how many there were."""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.utils import rdpcap


def main() -> None:
    packets = [packet[IP] for packet in rdpcap(sys.argv[1]) if IP in packet and UDP in packet and BTH in packet]
    for number, packet in enumerate(packets):
        sent = bytes(packet)
        del packet[BTH].icrc
        if bytes(packet) != sent:
            sys.exit(f"packet {number} has the ICRC {sent[-4:].hex()}, not {bytes(packet)[-4:].hex()}")
    print(len(packets))


if __name__ == "__main__":
    main()
