- name: Install k3s-shutdownd
  hosts: "{{ k3s_shutdownd_hosts | default('all') }}"
  become: true
  gather_facts: false
  roles:
    - k3s_shutdownd
